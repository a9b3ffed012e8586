"""What is known of each type of features: its precision, its extractor, and the proof that an extractor is right."""
