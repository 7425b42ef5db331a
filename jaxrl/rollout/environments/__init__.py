"""What answers the turns of an episode: a user's tools, and environments in TRL's form or the gym form."""
