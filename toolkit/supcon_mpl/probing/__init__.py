"""The feature cache of a frozen backbone, and heads that are fitted in closed form."""
