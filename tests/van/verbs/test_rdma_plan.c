/* The division of the pin budget. Needs no device. */
#include "van/verbs/plan.h"
#include "van/verbs/profiles.h"
#include "van/verbs/provider.h"
#include "van/verbs/wire.h"

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

#define TEST(name) static void name(void **state __attribute__((unused)))

static struct rdma_needs needs_of(size_t room, size_t endpoints, size_t links_each) {
  return (struct rdma_needs){.room = room,
                             .window = 4 * MIB,
                             .endpoint_count = endpoints,
                             .link_count = endpoints * links_each,
                             .rail_count = 1,
                             .page_size = 4 * KIB,
                             .shares_receives = true,
                             .costs = rdma_provider_find(mlx5_profile.vendor).costs,
                             .max_region = SIZE_MAX,
                             .max_work = 32768,
                             .max_receives = 32767,
                             .max_completions = 4194303};
}

/* Also checks what holds of every plan. */
static struct rdma_plan plan_of(const struct rdma_needs *needs) {
  struct rdma_budget budget = rdma_plan_budget(needs);
  size_t links = needs->link_count / needs->endpoint_count;
  struct rdma_plan plan = rdma_plan_endpoint(needs, &budget, links, SIZE_MAX);
  assert_true(plan.transit_size >= 8 * KIB && plan.slot_size >= MIN_SLOT_SIZE);
  assert_int_equal((plan.transit_size | plan.message_size) % needs->page_size, 0);
  assert_true(plan.receive_slots >= (plan.link_slots ? MIN_LINK_SLOTS : 4) && plan.send_slots >= 2);
  assert_int_equal(plan.link_slots == 0, needs->shares_receives);
  if (plan.link_slots)
    assert_true(plan.link_slots >= MIN_LINK_SLOTS && plan.receive_slots == links * plan.link_slots);
  assert_true((plan.receive_slots + plan.send_slots) * plan.slot_size <= plan.message_size);
  assert_in_range(plan.depth, MIN_DEPTH, FULL_DEPTH);
  assert_in_range(plan.completions, plan.receive_slots + links * plan.depth,
                  needs->max_completions);
  return plan;
}

/* What the kernel would charge, by the provider's rules rather than the plan's. */
static size_t pinned_on(const struct profile *profile, const struct rdma_needs *needs) {
  struct rdma_plan plan = plan_of(needs);
  size_t page = needs->page_size;
  struct ibv_qp_init_attr pair = {.cap = {.max_send_wr = plan.depth,
                                          .max_recv_wr = plan.link_slots,
                                          .max_send_sge = 1,
                                          .max_inline_data = profile->max_inline > 216 ? 216 : 96}};
  size_t link = round_up(profile->pair_size(&pair, true), page);
  assert_int_equal(link, rdma_plan_link_charge(needs, plan.depth));
  size_t queues = round_up(profile->completions_size(plan.completions), page) +
                  (plan.link_slots ? 0 : round_up(profile->srq_size(plan.receive_slots), page));
  assert_true(queues <= rdma_plan_endpoint_charge(needs, &plan));
  /* The device of every rail registers the one transit slab. */
  size_t slabs = plan.message_size + plan.transit_size;
  return needs->rail_count * (profile->has_doorbell_page * page + needs->link_count * link +
                              needs->endpoint_count * (slabs + queues));
}

static size_t pinned_by(const struct rdma_needs *needs) {
  return pinned_on(&mlx5_profile, needs);
}

TEST(two_peers_fit_in_64_kib_on_a_joint_node_too) {
  for (size_t endpoints = 1; endpoints <= 2; endpoints++)
    for (int shares = 0; shares <= 1; shares++) {
      struct rdma_needs needs = needs_of(64 * KIB, endpoints, 2);
      needs.shares_receives = shares;
      assert_in_range(pinned_by(&needs), 32 * KIB, 64 * KIB);
    }
}

TEST(half_of_a_larger_limit_is_left_for_the_caller_on_each_provider) {
  const struct profile *profiles[] = {&mlx5_profile, &mlx5_profile, &bnxt_re_profile,
                                      &irdma_profile};
  for (size_t i = 0; i < COUNT_OF(profiles); i++) {
    size_t room_for_link = profiles[i] == &mlx5_profile ? 64 * KIB : 256 * KIB;
    for (size_t room = 2 * MIB; room <= 4 * GIB; room += room / 3)
      for (size_t links = 1; links * room_for_link <= room && links <= 4096; links *= 2) {
        struct rdma_needs needs = needs_of(room, 2, links);
        needs.shares_receives = i == 0;
        needs.costs = rdma_provider_find(profiles[i]->vendor).costs;
        assert_true(pinned_on(profiles[i], &needs) <= room / 2);
      }
  }
}

TEST(each_of_hundreds_of_links_has_16_receive_slots) {
  for (size_t links = 2; links <= 256; links *= 2)
    for (int shares = 0; shares <= 1; shares++) {
      struct rdma_needs needs = needs_of(SIZE_MAX, 1, links);
      needs.shares_receives = shares;
      struct rdma_plan plan = plan_of(&needs);
      assert_true(plan.receive_slots >= 16 * links && plan.slot_size == 8 * KIB);
    }
}

TEST(the_window_and_the_reads_follow_the_speed) {
  const struct {
    uint64_t gigabits;
    size_t window;
    unsigned reads;
  } cases[] = {{0, 4 * MIB, 16},    {100, 4 * MIB, 16},  {200, 8 * MIB, 16},
               {400, 16 * MIB, 32}, {800, 32 * MIB, 32}, {3200, 32 * MIB, 32}};
  for (size_t i = 0; i < COUNT_OF(cases); i++) {
    struct rdma_needs needs = needs_of(SIZE_MAX, 1, 2);
    needs.window = rdma_plan_window(cases[i].gigabits * 1000000000, 4 * MIB);
    assert_int_equal(needs.window, cases[i].window);
    assert_int_equal(plan_of(&needs).reads, cases[i].reads);
  }
}

TEST(the_vans_of_all_rails_share_one_budget) {
  for (size_t rails = 2; rails <= 8; rails++)
    for (size_t room = 8 * MIB; room <= 4 * GIB; room *= 2) {
      struct rdma_needs needs = needs_of(room, 2, 4);
      needs.rail_count = rails;
      assert_true(pinned_by(&needs) <= room / 2);
      needs.room = SIZE_MAX;
      needs.pool_size = room;
      struct rdma_plan plan = plan_of(&needs);
      assert_true(rails * 2 * rdma_plan_slabs(&plan) <= room);
    }
}

TEST(slabs_shrink_before_queues) {
  struct rdma_needs needs = needs_of(8 * MIB, 1, 16);
  struct rdma_plan plan = plan_of(&needs);
  assert_int_equal(plan.depth, FULL_DEPTH);
  assert_true(plan.receive_slots >= AMPLE_RECEIVE_SLOTS);
  assert_in_range(plan.transit_size, 2 * MIB, 4 * MIB);
}

TEST(the_pool_size_caps_the_slabs) {
  for (size_t size = 24 * KIB; size <= GIB; size += size / 3) {
    struct rdma_needs needs = needs_of(SIZE_MAX, 2, 8);
    needs.pool_size = size;
    struct rdma_plan plan = plan_of(&needs);
    assert_true(2 * rdma_plan_slabs(&plan) <= size);
  }
}

TEST(thousands_of_peers_fit_a_small_device) {
  struct rdma_needs needs = needs_of(SIZE_MAX, 1, 4096);
  needs.max_completions = 32767;
  needs.max_region = 2 * MIB;
  needs.max_receives = 100;
  struct rdma_plan plan = plan_of(&needs);
  assert_true(plan.transit_size <= 2 * MIB && plan.message_size <= 2 * MIB);
  assert_int_equal(plan.receive_slots, 100);
}

TEST(no_room_gives_the_smallest_plan_whatever_the_page_size) {
  for (size_t page = 4 * KIB; page <= 64 * KIB; page *= 4) {
    struct rdma_needs needs = needs_of(0, 1, 2);
    needs.page_size = page;
    struct rdma_plan plan = plan_of(&needs);
    assert_int_equal(rdma_plan_slabs(&plan), page + max_size(page, 8 * KIB));
  }
}

int main(void) {
  const struct CMUnitTest tests[] = {
      cmocka_unit_test(two_peers_fit_in_64_kib_on_a_joint_node_too),
      cmocka_unit_test(half_of_a_larger_limit_is_left_for_the_caller_on_each_provider),
      cmocka_unit_test(each_of_hundreds_of_links_has_16_receive_slots),
      cmocka_unit_test(the_window_and_the_reads_follow_the_speed),
      cmocka_unit_test(the_vans_of_all_rails_share_one_budget),
      cmocka_unit_test(slabs_shrink_before_queues),
      cmocka_unit_test(the_pool_size_caps_the_slabs),
      cmocka_unit_test(thousands_of_peers_fit_a_small_device),
      cmocka_unit_test(no_room_gives_the_smallest_plan_whatever_the_page_size),
  };
  return cmocka_run_group_tests(tests, NULL, NULL);
}
