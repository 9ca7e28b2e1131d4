import pytest
import torch

from importing.authors import Decoder, Style
from support import shared_folder


@pytest.fixture(scope="session")
def checkpoints():
    return shared_folder("checkpoints")


@pytest.fixture(scope="session")
def learner(book):
    """Trains a character model on `book`, as a tutorial does."""
    text = book.read_text(encoding="utf-8")
    characters = sorted(set(text))
    data = torch.tensor([characters.index(character) for character in text])

    def train(steps=250, **style):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            model = Decoder(Style(**{"vocabulary": len(characters), "length": 16, "depth": 1} | style))
            optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
            for _ in range(steps):
                rows = data[torch.randint(len(data) - 17, (16, 1)) + torch.arange(17)]
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(rows[:, :-1]).transpose(1, 2), rows[:, 1:]).backward()
                optimizer.step()
        return model.eval()

    return train
