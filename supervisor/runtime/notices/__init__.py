"""`--on-event`: telling the user's command what happens to the job."""
