"""A lab's day: two users train, an admin looks on, and a third person submits from a laptop."""

import pytest

pytestmark = [pytest.mark.shared, pytest.mark.torch, pytest.mark.timeout(900)]

TRAIN = """
import getpass, os, time, torch
data = torch.utils.data.TensorDataset(x := torch.rand(256, 1), 3 * x + 1)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
for _ in range(8):
    for inputs, targets in torch.utils.data.DataLoader(data, batch_size=8, num_workers=1):
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        optimizer.step()
torch.save(model.state_dict(), "model.pt")
print(f"{getpass.getuser()} found the slope {model.weight.item():.1f}")
print(file=open("trained", "w"), flush=True)
while not os.path.exists("go"):
    time.sleep(0.05)
"""


def test_each_person_trains_under_their_own_account(lab):
    for person in (lab.ada, lab.bob, lab.cy):
        person.file("train.py").write_text(TRAIN)
    jobs = {person: person.submit("exec python train.py") for person in (lab.ada, lab.bob)}
    for owner, other in ((lab.ada, lab.bob), (lab.bob, lab.ada)):
        owner.await_file("trained")
        assert owner.file("model.pt").stat().st_uid == owner.uid
        for command in ("logs", "cancel"):
            other.run(command, jobs[owner], "--owner", owner.name, status=2)
        assert f"{owner.name} found the slope 3.0" in lab.eve.run("logs", jobs[owner]).stdout
    lab.eve.run("cancel", jobs[lab.bob])
    assert "cancelled by eve" in lab.bob.run("wait", jobs[lab.bob], status=143).stderr
    lab.ada.file("go").touch()
    lab.ada.run("wait", jobs[lab.ada])

    lab.cy.file("go").touch()
    said = lab.cy.over_tls().output("python train.py", "--cwd", "/home/cy")
    assert "cy found the slope 3.0" in said
