"""Qualcomm's SDK, driven in a child process so that its crashes and its chatter stay out of ours."""
