"""Estimating which videos of an unlabeled pool are fake."""
