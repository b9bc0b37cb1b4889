"""The sockets that rounds travel on, and each role's two ends of them. No Ray, and no torch."""
