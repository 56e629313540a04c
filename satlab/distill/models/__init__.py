"""The translator, its students, and how they are spliced in and decoded."""
