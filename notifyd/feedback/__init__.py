"""What comes back after a mail was sent: bounces, delays and complaints."""
