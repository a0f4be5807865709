"""The wire. smtplib can't hold back the final dot, pipeline, or put a deadline on a whole reply."""
