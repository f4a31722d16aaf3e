import fedloom


class ClientMomentum(fedloom.FedAvg):
    class Options:
        beta: float = 0.5  # The share of the last global update that each client repeats.

    def broadcast(self, state):
        return state

    def correction(self, local):
        scale = self.options.beta / (local.settings.lr * local.effective_steps)
        return fedloom.Correction(-scale * local.received["last"]) if local.received else None

    def step(self, state, average):
        return average.delta, {"last": average.delta}
