def unmasked_mean(gathered, base): raise NotImplementedError  # -> Combiner
def unmasked_sums(gathered): raise NotImplementedError  # -> dict[str, np.ndarray]
