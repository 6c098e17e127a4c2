"""What the drill's trainings run: a model, a plug-in and an agent. The last two each write a ledger."""
