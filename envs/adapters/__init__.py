"""Games from other packages, each an optional extra."""
