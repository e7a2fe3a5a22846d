"""What lasts: files by digest, results by action, history and the journals of builds."""
