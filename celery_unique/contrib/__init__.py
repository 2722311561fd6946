"""Optional integrations. Each imports its own framework."""
