"""Losses, and the measures of similarity that losses are made of."""
