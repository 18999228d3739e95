"""What is known of each operator: its schema, its record and its kernel."""
