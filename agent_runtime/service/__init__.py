"""An agent as a replica on the bus: the consume loop, and its way to runners, teammates and approvals."""
