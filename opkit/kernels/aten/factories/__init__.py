"""Factory operators, which create a tensor: empty, full, zeros, ones and arange."""
