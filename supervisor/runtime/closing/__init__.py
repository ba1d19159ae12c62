"""What the supervisor does once the job's processes are gone."""
