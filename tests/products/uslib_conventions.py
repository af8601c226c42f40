"""Where uslib's conventions differ from ours: for each, a change to our product that adopts theirs."""

from dataclasses import replace

from seriatim_kernels import balance, clamp, monthly, monthly_growth, number
from seriatim_kernels.products.universal_life import charges_on, death_benefit


def before(product, name, event):
    return product.replace(name, with_=[event, product.event(name)])


def after(product, name, event):
    return product.replace(name, with_=[product.event(name), event])


def stepped_inflation(product):
    def step(policy, month, state):
        state.price_level = (1 + policy.expense_inflation) ** (month.policy_year - 1)

    return before(product, "pay_expenses", step)


def month_end_values(product):
    def at_end(policy, month, state):
        state.account_mid_month = state.account

    return before(product, "die", at_end)


def opening_death_benefit(product):
    class State(product.state):
        fixed_benefit: float

    def fix(policy, month, state):
        state.fixed_benefit = death_benefit(policy, month, state.account)

    def pay(policy, month, state):
        state.death_benefits = state.deaths * state.fixed_benefit

    return before(product, "take_charges", fix).replace("pay_death_benefit", with_=pay, state=State)


def monthly_surrender_charge(product):
    def pay(policy, month, state):
        run_off = policy.yearly_run_off * (month.policy_month % 12 + 1) / 12
        charge = max(policy.unit_surrender_charge - run_off, 0) * policy.face_amount / 1000
        state.surrender_benefits = state.lapses * max(state.account_mid_month - charge, 0)

    return product.replace("pay_surrenders", with_=pay)


def with_run_off(product):
    class Policy(product.policy):
        yearly_run_off: float = number("fall in the unit surrender charge")

    return replace(product, policy=Policy)


def risk_after_fees(product):
    def fees(policy, month, terms):
        return charges_on(policy, month, terms, 0)

    def take_charges(policy, month, state):
        left = max(state.account - fees(policy, month, policy), 0)
        state.fixed_benefit = death_benefit(policy, month, left)
        at_risk = state.fixed_benefit / monthly_growth(policy.guaranteed_rate) - left
        state.charges = charges_on(policy, month, policy, at_risk)
        state.exhausted = state.charges > state.account
        state.account = max(state.account - state.charges, 0)

    def roll_shadow(policy, month, state):
        shadow, growth = policy.shadow, monthly_growth(policy.shadow.interest)
        funded = state.shadow_account + state.premium * (1 - shadow.premium_load)
        at_risk = state.fixed_benefit / growth - max(funded - fees(policy, month, shadow), 0)
        state.shadow_account = (funded - charges_on(policy, month, shadow, at_risk)) * growth
        state.guaranteed = state.shadow_account > 0

    return product.replace("take_charges", with_=take_charges).replace(
        "roll_shadow_account", with_=roll_shadow
    )


def expenses_on_survivors(product):
    def pay(policy, month, state):
        certain = month.policy_month < 12 * policy.certain_years
        open_contracts = state.vested if certain else state.policies
        state.expenses = open_contracts * policy.maintenance_expense / 12 * state.price_level

    return after(product.replace("pay_expenses", with_=[]), "die", pay)


def free_amount_fixed_yearly(product):
    class State(product.state):
        free_amount: float = balance()

    def fix(policy, month, state):
        if month.policy_month % 12 == 0:
            state.free_amount = policy.free_share * state.account

    def pay(policy, month, state):
        charge = policy.surrender_charge * (state.account_mid_month - state.free_amount)
        state.surrender_value = max(state.account_mid_month - charge, state.minimum_value)
        state.death_benefits = state.deaths * max(state.account_mid_month, state.surrender_value)

    return after(product, "invest_premium", fix).replace("pay_death_benefit", with_=pay, state=State)


def riders_at_period_ends(product):
    class State(product.state):
        drawn: float = balance()
        """How far their benefit base has fallen below the one that sets the income."""

    def settle_month(policy, month, state):
        if month.policy_month % 3 == 2:
            due = (state.glwb_base - state.drawn) * policy.glwb.fee + state.ratchet_base * policy.ratchet.fee
            state.account = max(state.account - (due + state.rollup_base * policy.rollup.fee) / 4, 0)
        if month.policy_month % 12 == 11:
            remaining = max(state.glwb_base - state.drawn, state.account)
            state.glwb_base = max(state.glwb_base, state.account)
            state.drawn = state.glwb_base - remaining
            if month.age < policy.ratchet.to_age:
                state.ratchet_base = max(state.ratchet_base, state.account)
            if month.age < policy.rollup.to_age:
                state.rollup_base *= 1 + policy.rollup.rate
        state.account_mid_month = state.account

    for event in ("step_up", "charge_rider_fees", "roll_up"):
        product = product.replace(event, with_=[])
    return replace(before(product, "die", settle_month), state=State)


def base_falls_with_withdrawals(product):
    def draw(policy, month, state):
        state.drawn = min(state.drawn + state.glwb_withdrawal, state.glwb_base)

    def lapse(policy, month, state):
        guarantee = max(state.guarantee, state.ratchet_base, state.rollup_base, state.glwb_base - state.drawn)
        rule, moneyness = policy.dynamic_lapse, guarantee / max(state.account, 1e-9)
        factor = clamp(1 - rule.slope * (moneyness - rule.threshold), rule.floor, rule.cap)
        state.lapse_rate = monthly(policy.lapse_rate * factor)

    return after(product, "withdraw_for_life", draw).replace("lapse_dynamically", with_=lapse)


def premium_stays_guaranteed(product):
    def restore(policy, month, state):
        if policy.ratchet.to_age + policy.rollup.to_age > 0:
            state.guarantee = policy.face_amount

    return before(product, "die", restore)


def nothing_when_first_spent(product):
    def no_top_up(policy, month, state):
        if state.glwb_withdrawal > 0:
            state.maturity_benefits = 0
        if state.account <= 0:
            state.death_benefits = 0

    return after(product, "pay_death_benefit", no_top_up)
