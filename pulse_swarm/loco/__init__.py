"""PULSELoCo: sparse pseudo-gradients with error feedback, and the outer step that every trainer repeats."""
