"""Rewards: functions, models and servers, summed by weight."""
