"""The record of what jails did, kept where no jail can see it."""
