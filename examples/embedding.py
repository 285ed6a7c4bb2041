"""Embeds sentences through a warm function, which loads its model once on each card.

python examples/embedding.py
"""

import vramq

NAME = "sentence-transformers/all-MiniLM-L6-v2"


def load():
    # Imported here, so that a caller need not load them.
    import torch
    from transformers import AutoModel, AutoTokenizer

    print("loading", NAME)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModel.from_pretrained(NAME).to(device).eval().requires_grad_(False)
    return AutoTokenizer.from_pretrained(NAME), model


@vramq.warm(setup=load)
def embed(loaded, text):
    tokenizer, model = loaded
    tokens = tokenizer(text, return_tensors="pt").to(model.device)
    return model(**tokens).last_hidden_state[0].mean(0).tolist()


if __name__ == "__main__":
    texts = [f"This is sentence number {number}." for number in range(200)]
    vectors = list(vramq.Client().map("embedding:embed", texts, vram="2G", model=NAME))
    print(f"{len(vectors)} vectors of {len(vectors[0])} numbers")
