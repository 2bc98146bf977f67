"""From a policy to paths, or to the statistics that learning needs."""
