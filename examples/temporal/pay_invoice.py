"""Start a run of billing.py's agent, follow it, and ask the user to approve each payment."""

from ferrule import Paused
from ferrule.temporal import Client

billing = Client("billing")
run_id = billing.start("Pay invoice 17.", run_id="invoice-17")
try:
    for event in billing.follow(run_id):
        if event.type == "tool_result":
            print(f"{event.name}: {event.text}")
except Paused as pause:
    approve, deny = [], []
    for call in pause.calls:
        answer = input(f"Run {call.name}({call.args})? It {call.why}. [y/N] ")
        (approve if answer.strip().lower() == "y" else deny).append(call.id)
    print(billing.resume(run_id, approve=approve, deny=deny).output)
else:
    print(event.result.output)
