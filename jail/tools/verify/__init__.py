"""`jail verify`: trying forbidden actions under a real profile, each with a control. Private."""
