"""What `satlab distill` is asked for: its config, its students' shapes, and its stages."""
