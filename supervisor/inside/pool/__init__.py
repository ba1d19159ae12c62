"""DataLoader workers that the supervisor launches, and that are replaced when they die."""
