"""Rules in a host: plan, parameters, graft, guard, splice and record."""
