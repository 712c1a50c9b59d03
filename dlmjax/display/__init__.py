"""What a user looks at: in a terminal, a notebook or a report."""
