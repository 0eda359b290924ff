"""A valid request and reply of every method, with every optional field filled in."""

from pulse_swarm.protocol import messages as m
from pulse_swarm.protocol import methods as to
from pulse_swarm.protocol.chain import Chain
from pulse_swarm.protocol.group_records import CompletionRecord, GroupFilter, GroupRecord
from pulse_swarm.protocol.manifest import ConfigRef
from pulse_swarm.protocol.reports import Connection, Credit, Report, Traffic, Vitals
from pulse_swarm.protocol.sampling import Completion, PackedCompletion
from pulse_swarm.protocol.validation import challenge_of
from pulse_swarm.protocol.wire import sign
from support.groups import job
from support.runs import blob, commit, contribution, digest, identity, manifest, settings_with

ALICE, BOB, ORGANISER = map(identity, ["alice", "bob", "organiser"])
AUTHORS = {key.peer_id: key for key in (ALICE, BOB, ORGANISER)}

_OWN_CODE = {
    "settings": settings_with(private=True, shards=3, inner_steps=4, reward_funcs=["r.py:f"]),
    "code_files": {"r.py": blob("code")},
}
_RUN = sign(ORGANISER, manifest().body.model_copy(update=_OWN_CODE))
_ROOT, _SUMS, _ADDRESSES = Chain(_RUN).root, [blob(shard) for shard in range(3)], ["/ip4/127.0.0.1/tcp/1"]
_OF_ROUND = {"run": _RUN.id, "parent": _RUN.id}
_SCORE = m.Evaluation(
    round=0,
    commit=_RUN.id,
    score=0.5,
    prompts=9,
    examples=[m.Example(prompt="1+1", completion="2", reward=1)],
    metrics={"reward_std": 0.5},
)
_REPORT = Report(
    metrics={"loss": -0.25},
    sampling_seconds=1,
    training_seconds=2,
    scoring_seconds=0.5,
    late_samples=2,
    credits=[Credit(peer=BOB.peer_id, fate="stale", samples=8, reason="old")],
)
_TRAFFIC = Traffic(
    sent=1,
    received=2,
    connections=[Connection(peer=BOB.peer_id, relayed=True, received_per_second=3, sent_per_second=4)],
)
_VITALS = Vitals(samples=8, samples_per_second=0.5, traffic=_TRAFFIC, announced=_RUN.id, awaiting=[BOB.peer_id])
_CONFIG = ConfigRef(order=digest(), learning_rate=1e-5, scoring=1, save_every=20)
_PARTS = sorted(
    (contribution(_RUN, who, _ROOT, evaluation=_SCORE, report=_REPORT, config=_CONFIG) for who in (ALICE, BOB)),
    key=lambda c: c.author,
)
_WITNESSES = [
    sign(
        AUTHORS[c.author],
        m.Attestation(contribution=c.id, challenge=challenge_of(_SUMS), sketches=[[1, -2, 3, 4.5]] * 3),
    )
    for c in _PARTS
]
_OUTCOME = m.Outcome(weights_hash=digest(1), state_hash=digest(2), patch=blob(), changed=7)
_TIMING = m.Timing(seconds=5, exchange_seconds=1)
_COMMIT = commit(_RUN, ALICE, _ROOT, _PARTS, sums=_SUMS, attestations=_WITNESSES, outcome=_OUTCOME, timing=_TIMING)
_PLAN = sign(ALICE, m.Plan(**_OF_ROUND, attempt=0, contributions=_PARTS, owners=[BOB.peer_id] * 3))
_SUM = sign(BOB, m.ShardSum(**_OF_ROUND, plan=_PLAN.id, shard=1, blob=blob()))
_SNAPSHOTS = [m.Snapshot(commit=_COMMIT.id, weights=blob(1), state=blob(2))]
_FINALITY = sign(
    ORGANISER,
    m.Finality(run=_RUN.id, epoch=0, position=_ROOT.position, bootstrap=BOB.peer_id, halt=1, wanted_rounds=[20]),
)
_STATUS = sign(
    ALICE,
    m.Status(
        run=_RUN.id,
        serial=1,
        role="trainer",
        name="alice",
        device="cpu",
        activity="training",
        head=_ROOT.position,
        stored=_ROOT.position,
        evaluation=_SCORE,
        snapshots=_SNAPSHOTS,
        addresses=_ADDRESSES,
        pace_seconds=1.5,
        trainers=2,
        orders=digest("orders"),
        version="1.0",
        skipped_steps=1,
        finality=_FINALITY,
        refused=_COMMIT.id,
        started=1,
    ),
)
_ORDERS = [
    sign(ORGANISER, m.Order(run=_RUN.id, number=1, action="admit", peer=ALICE.peer_id)),
    sign(ORGANISER, m.Order(run=_RUN.id, number=2, action="ban", peer=BOB.peer_id, anchor=_COMMIT.id)),
    sign(ORGANISER, m.Order(run=_RUN.id, number=3, action="amend", anchor=_COMMIT.id, manifest=_RUN.body)),
]
_GROUP = GroupRecord(
    round=1,
    trainer=ALICE.peer_id,
    trainer_name="alice",
    sampler=BOB.peer_id,
    sampler_name="bob",
    prompt="1+1",
    answer="2",
    functions=["f", "g"],
    completions=[CompletionRecord(text="2", tokens=2, reward=1, rewards=[1, None])],
    size=2,
)

EXCHANGES = [
    (
        to.APPLY,
        to.Application(peer=BOB.peer_id, role="trainer", name="bob", proof=digest()),
        to.Verdict(standing="waiting"),
    ),
    (
        to.DESCRIBE,
        to.Nothing(),
        to.Description(
            run=_RUN,
            head=_COMMIT.id,
            snapshots=_SNAPSHOTS,
            best=[m.BestRound(evaluation=_SCORE, patches=[blob()])],
            finality=_FINALITY,
            is_restored=True,
            amendment=_ORDERS[-1],
            scores=[_SCORE],
        ),
    ),
    (to.HEARTBEAT, to.Heartbeat(status=_STATUS, vitals=_VITALS), to.Heartbeat(status=_STATUS, duplicate=_STATUS)),
    (to.ORDERS, to.OrdersRequest(after=digest()), to.OrdersPage(orders=_ORDERS, more_after=digest())),
    (
        to.PEER_LIST,
        to.PeerListRequest(roles=["trainer"]),
        to.PeerList(
            peers=[to.ListedPeer(status=_STATUS, seconds_ago=1.5, vitals=_VITALS)],
            applicants=[to.Applicant(peer=BOB.peer_id, role="trainer", name="bob")],
        ),
    ),
    (to.COMMITS, to.CommitsRequest(newest=_COMMIT.id, count=2), to.Commits(commits=[_COMMIT])),
    (to.BLOB_INDEX, to.IndexRequest(hash=digest(), size=9, wait=True), to.Bytes(data=bytes(32))),
    (to.BLOB_CHUNK, to.ChunkRequest(blob=blob(), chunk=0, start=1, length=2), to.Bytes(data=b"ab")),
    (
        to.JOIN_TREE,
        to.TreeRequest(patch=blob(), addresses=_ADDRESSES),
        to.TreeParents(parents=[to.TreeParent(peer=BOB.peer_id, addresses=_ADDRESSES)]),
    ),
    (to.PATCHES, to.PatchesRequest(commit=_COMMIT.id), to.Patches(patches=[blob()], kept="0 to 3")),
    (to.READ_AS, to.ReaderRequest(vouchers=[sign(ALICE, m.Voucher(reader=BOB.peer_id))], proof=digest()), to.Nothing()),
    (to.POST_GROUP, _GROUP, to.Nothing()),
    (to.READ_GROUPS, GroupFilter(round=1, min_reward=0, max_reward=1, last=2), to.Groups(groups=[_GROUP])),
    (to.STATE, to.StateRequest(last=1), to.Bytes(data=b"{}")),
    *((to.ROUND, to.RoundPost.of(message), to.Nothing()) for message in (_PARTS[0], _PLAN, _SUM)),
    (
        to.ATTEST,
        to.AttestationRequest(contribution=_PARTS[0].id, challenge=digest()),
        to.AttestationReply(attestation=_WITNESSES[0]),
    ),
    (
        to.SAMPLE,
        to.SampleRequest(run=_RUN.id, round=0, jobs=[job()], config=_CONFIG),
        to.Samples(
            commit=_RUN.id, completions=[PackedCompletion.of(Completion(tokens=[1, 2], logprobs=[-0.5, 0]))] * 2
        ),
    ),
]
