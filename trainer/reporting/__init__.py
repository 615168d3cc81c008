"""What a run tells people: its log, its progress and its report."""
