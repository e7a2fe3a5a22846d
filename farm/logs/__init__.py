"""The logs of a build's steps, whether those have ended or are running."""
