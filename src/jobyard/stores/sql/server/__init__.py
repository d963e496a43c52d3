"""What the dialects that talk to a server share: connections, deadlines and retries."""
