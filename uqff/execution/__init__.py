"""Running a job: plan its files, fill them in a staging folder, and publish them together."""
