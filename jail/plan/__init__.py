"""From a request and facts about the host to a plan. Nothing here changes anything. Private."""
