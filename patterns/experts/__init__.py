"""Mixture-of-experts layers, and their routers."""
