"""Nesting, links, steps and families."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import T0, annotation, frame, kernel, launch, load, marker, one, op, rows, training

from stepscope.knowledge.kernel_names import family_of, short_name

SPANS = st.lists(st.tuples(st.integers(0, 30), st.integers(1, 20)), max_size=12, unique=True)


@given(SPANS, SPANS)
def test_both_trees_agree_with_their_definition(calls, frames):
    run = load([op("a", *span) for span in calls] + [frame("f", *span) for span in frames])
    [trace] = [subject.trace for subject in run._traces.subjects()]
    spans = [set(range(start, start + length)) for start, length in calls + frames]
    call_ids, frame_ids = range(len(calls)), range(len(calls), len(spans))

    def innermost(index, among):
        around = [other for other in among if other != index and spans[index] <= spans[other]]
        return max(around, key=lambda other: (min(spans[other]), -max(spans[other])), default=-1)

    parents = [innermost(index, tree) for tree in (call_ids, frame_ids) for index in tree]
    assert trace.events.parent.tolist() == parents
    assert trace.events.frame.tolist() == [innermost(index, frame_ids) for index in range(len(spans))]
    for index, span in enumerate(spans):
        children = (spans[child] for child, parent in enumerate(parents) if parent == index)
        assert trace.events.self_time[index] == 1000 * len(span.difference(*children))


def test_equal_times_nest_as_the_writer_orders_parents():
    parents_first = [op("p", 0, 9), op("c", 1, 2), op("outer", 20, 5), op("inner", 20, 5)]
    children_first = [op("c", 1, 2), op("p", 0, 9), op("inner", 20, 5), op("outer", 20, 5)]
    for events in (parents_first, children_first):
        assert one(load(events), "select depth from events where name = 'inner'") == 1


def test_one_graph_launch_owns_hundreds_of_kernels():
    work = [kernel("k", 20 + index, 1, 5) for index in range(500)]
    run = load([marker(1, 0, 10), op("replay", 1, 8), launch(5, 2, name="cudaGraphLaunch"), *work])
    assert rows(run, "select launch_id, op_id, step, count(*) from events where kind = 'kernel' group by all") == [
        (2, 1, 1, 500)
    ]
    assert one(run, "select duration_ns, host_duration_ns from steps") == (520_000, 10_000)


def test_a_repeated_correlation_links_to_the_latest_launch():
    run = load([launch(5, 0), launch(5, 50), kernel("a", 10, 1, 5), kernel("b", 60, 1, 5)])
    assert rows(run, "select launch_id from events where kind = 'kernel' order by id") == [(0,), (1,)]


def test_merged_ranks_keep_their_own_launches():
    def rank(number):
        calls = [launch(n, n * 20 + number * 3, pid=100 + number) for n in (1, 2)]
        return calls + [kernel("k", n * 20 + 10, 1, n, device=number) for n in (1, 2)]

    assert rows(load(rank(0) + rank(1)), "select launch_id from events where kind = 'kernel' order by id") == [
        (0,),
        (1,),
        (4,),
        (5,),
    ]


def test_the_external_id_names_the_operator_only_where_nesting_cannot():
    run = load(
        [
            op("aten::mm", 0, 9, External_id=70),
            op("wrong", 10, 9, External_id=3),
            launch(1, 2, tid=99, External_id=70),
            *(
                kernel("k", 30 + number, 1, number, External_id=external)
                for number, external in ((1, 70), (2, 70), (3, 3))
            ),
        ]
    )
    assert rows(run, "select op_id from events where kind = 'kernel' order by id") == [(0,), (0,), (None,)]


def test_backward_links_to_the_last_forward_operator_of_its_number():
    forward = [op("aten::linear", 0, 9, Sequence_number=4), op("aten::addmm", 2, 5, Sequence_number=4)]
    run = load([*forward, op("AddmmBackward0", 20, 5, tid=2, Sequence_number=4, Fwd_thread_id=1)])
    assert rows(run, "select forward_id from events order by id") == [(None,), (None,), (1,)]


def test_flows_settle_backward_links_between_forward_threads():
    flow = {"cat": "fwdbwd", "name": "fwdbwd", "id": 1, "pid": 100}
    run = load(
        [
            *(op("aten::mul", tid, 5, tid=tid, Sequence_number=4) for tid in (1, 2)),
            op("MulBackward0", 20, 5, tid=3, Sequence_number=4, Fwd_thread_id=1),
            flow | {"ph": "s", "tid": 1, "ts": T0 + 1},
            flow | {"ph": "f", "tid": 3, "ts": T0 + 20},
        ]
    )
    assert one(run, "select forward_id from events where id = 2") == 0


def windows(run):
    return rows(run, f"select step, start_ns // 1000 - {T0}, duration_ns // 1000, partial from steps")


def test_a_step_ends_with_its_device_work_and_the_first_waits_for_earlier_work():
    run = load(
        [
            *(marker(7, 0, 10), launch(11, 1), marker(8, 10, 10), launch(12, 11), marker(9, 20, 300), launch(13, 21)),
            *(kernel("k", *times) for times in ((-5, 45, 10), (40, 60, 11), (100, 50, 12), (150, 10, 13))),
        ]
    )
    assert windows(run) == [(7, 40, 60, False), (8, 100, 50, False), (9, 150, 170, False)]
    assert rows(run, "select step from events where kind = 'kernel' order by id") == [(None,), (7,), (8,), (9,)]


def test_the_empty_step_after_the_last_is_partial():
    assert windows(load([*training(2), marker(3, 200, 1)])) == [
        (1, 0, 100, False),
        (2, 100, 100, False),
        (3, 200, 1, True),
    ]


def test_a_marker_on_two_threads_is_one_step_and_repeated_numbers_become_ordinals():
    assert windows(load([marker(5, 0, 10), marker(5, 1, 12, tid=2)])) == [(5, 0, 13, False)]
    assert [step for step, *_ in windows(load([marker(5, 0, 10), marker(5, 10, 10)]))] == [0, 1]


def test_slow_first_steps_are_set_aside():
    lengths = [900, 400, 100, 101, 99, 100]
    run = load([marker(index, sum(lengths[:index]), length) for index, length in enumerate(lengths)])
    [step] = run.summary().rows("step_time")
    assert (step["warm_up_steps"], step["steps"], step["median_ns"], step["max_ns"]) == (2, 4, 100_000, 101_000)


def sequence(names):
    return [(op if name.startswith("aten") else annotation)(name, index * 10, 9) for index, name in enumerate(names)]


MLP = ["aten::linear", "aten::relu", "aten::linear", "aten::relu", "aten::linear"]
LAYER = ["aten::layer_norm", "aten::linear", "aten::gelu", "aten::linear", "aten::add"]


@pytest.mark.parametrize(
    ("names", "starts"),
    [
        (MLP * 4, [0, 50, 100, 150]),
        (["aten::randn", "aten::to", *MLP * 3], [20, 70, 120]),
        ([*MLP * 3, "aten::item"], [0, 50, 100]),
        (["aten::embedding", *LAYER * 12, "aten::argmax"] * 3, [0, 620, 1240]),
        ([*MLP, "Optimizer.step#SGD.step"] * 3, [0, 59, 119]),
        ([*MLP, "Optimizer.step#A.step", "aten::mul", "Optimizer.step#A.step"] * 4, [0, 79, 159, 239]),
        (["enumerate(DataLoader)#_Iter.__next__", *MLP] * 2, [0, 60]),
        (["execute_context_1(9)_generation_0(0)", *MLP, "execute_context_0(0)_generation_1(1)", "aten::mm"], [0, 60]),
    ],
)
def test_steps_are_inferred_from_repetition_and_labelled_so(names, starts):
    run = load(sequence(names))
    assert [start for _, start, *_ in windows(run)] == starts
    assert rows(run, "select distinct inferred from steps") == [(True,)]


def test_an_annotation_around_each_iteration_gives_steps_of_any_content():
    inside = [op(f"aten::op{index}", index * 50 + 1, 9) for index in range(4)]
    run = load([annotation(f"batch {index}", index * 50, 40) for index in range(4)] + inside)
    assert [start for _, start, *_ in windows(run)] == [0, 50, 100, 150]


@pytest.mark.parametrize(
    "names", [["aten::embedding", *LAYER * 12], ["aten::conv2d", *LAYER * 12, "aten::tanh"], LAYER]
)
def test_the_layers_of_one_pass_are_not_steps(names):
    assert rows(load(sequence(names)), "select name, inferred from steps") == [("whole trace", True)]


@pytest.mark.parametrize(
    ("name", "family"),
    [
        ("nvjet_tst_128x256_64x4_2x1_v_bz_TNT", "matmul"),
        ("Cijk_Ailk_Bljk_BBS_BH_MT64x64x32", "matmul"),
        ("void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_64x64>(Params)", "matmul"),
        ("sm90_xmma_fprop_implicit_gemm_bf16", "convolution"),
        ("void flash::flash_fwd_kernel<Traits<cutlass::bfloat16_t>>(Params)", "attention"),
        ("void vllm::rms_norm_kernel<c10::Half>(c10::Half*)", "normalisation"),
        ("triton_red_fused_native_layer_norm_3", "normalisation"),
        ("triton_poi_fused_all_reduce_convolution_1", "elementwise"),
        ("void at::native::vectorized_elementwise_kernel<4, FuncClamp<ConvertOp>>(int)", "elementwise"),
        ("void at::native::reduce_kernel<512, ReduceOp<float, MeanOps<float>>>(int)", "reduction"),
        ("smallReduceKernel", "reduction"),
        ("fbgemm::split_embedding_codegen_forward", "embedding"),
        ("ncclDevKernel_AllGather_RING_LL(ncclDevComm*)", "communication"),
        ("void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(int)", "communication"),
        ("void vllm::cross_device_reduce_1stage<half, 2>(int)", "communication"),
        ("void dpsk::ep::internode::dispatch<true>(int)", "communication"),
        ("void tensorrt_llm::kernels::oneShotAllReduceKernel<half>(Params)", "communication"),
        ("mscclKernel_Sum_half_LL", "communication"),
        ("my_kernel", "other"),
    ],
)
def test_kernel_families(name, family):
    assert family_of(name).label == family


def test_a_nameless_kernel_takes_its_family_from_its_arguments_or_operator():
    work = [kernel("k1", 9, 1, 1), kernel("k2", 10, 1, 2, Collective_name="allreduce")]
    assert rows(load([op("aten::addmm", 0, 5), launch(1, 1), *work]), "select family from events order by id")[2:] == [
        ("matmul",),
        ("communication",),
    ]


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (
            "void at::native::reduce_kernel<512, at::native::ReduceOp<float, at::native::MeanOps<float> > >(int)",
            "reduce_kernel<MeanOps>",
        ),
        ("std::enable_if<!(false), void>::type internal::gemvx::gemv_kernel<int>(Params)", "gemv_kernel"),
        ("_ZN7cutlass13device_kernelINS_4gemm6kernel13GemmUniversalIiEEEEvNT_6ParamsE", "device_kernel<GemmUniversal>"),
        ("Memcpy HtoD (Pageable -> Device)", "Memcpy HtoD (Pageable -> Device)"),
        ("execute_context_0(0)_generation_4(4)", "execute_context_0(0)_generation_4(4)"),
    ],
)
def test_short_names(name, short):
    assert short_name(name) == short
