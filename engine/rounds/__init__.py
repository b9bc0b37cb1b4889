"""The router's work: requests, rounds and the controller. No torch."""
