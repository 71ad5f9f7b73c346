"""Runs workers on the nodes of a Ray cluster. Ray is imported only once one is named."""
