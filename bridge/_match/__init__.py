"""From two graphs to a plan. It may guess, and nothing trusts it."""
