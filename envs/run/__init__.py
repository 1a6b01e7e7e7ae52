"""What surrounds a training run: its flags, its folder, its progress, diagnoses and report."""
