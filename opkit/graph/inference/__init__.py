"""Shape inference: the rules, data propagation, the report, and explanations of errors."""
