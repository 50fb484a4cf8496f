"""What the passes work with: our operators, the plan, match records and a node builder."""
