"""What can be done to galleries, in terms of snapshots and drafts. It knows no message or transport."""
