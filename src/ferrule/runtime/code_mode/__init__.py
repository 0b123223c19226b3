"""Code mode: a sandboxed script calls tools, and resumes by replaying its finished calls."""
