-- Decides a request: all of its rules are charged, or none.
--
-- Each of its keys has a link in a chain. A link works out its charges and asks the next; the
-- verdict comes back along the chain, and each saves its charges or does without them.
-- A rule names its `field` in the subject's hash, or else has a key to itself.

-- How far the rule's clock is ahead of the wall clock.
local function skew_of(rule)
  return (rule.boundaries or rule.algorithm == 'slots') and 0 or skew
end

local function step_of(rule)
  local room = rule.cost and rule.ceiling - max(rule.cost, rule.least or 0) or math.huge
  return algorithms[rule.algorithm](rule, room, now + skew_of(rule))
end

local function own_key_link(rule, number, next_link)
  local step = step_of(rule)

  return function(ticket, refused)
    local key, at = KEYS[taken + number], replied + 3 * rule.index
    local wait, remaining, reset, save = step(key, rule.cost, ticket)
    if wait > 0 and not rule.shadow then refused = true end
    if next_link then refused = next_link(ticket, refused) end

    if refused and wait == 0 then wait, remaining, reset, save = step(key) end
    reply[at + 1], reply[at + 2], reply[at + 3] = wait, remaining, reset
    if save then save() end
    return refused
  end
end

-- Rules that share a subject share one read and one write.
local function fields_link(rules, number, next_link)
  local fields, steps, writes, places, ledger, usual_steps = {}, {}, {}, {}, nil, nil
  for index, rule in ipairs(rules) do
    fields[index], steps[index] = rule.field, step_of(rule)
    if rule.boundaries then
      ledger, usual_steps, places[#places + 1] = quotas(), usual_steps or {}, index
      usual_steps[index] = steps[index]
    end
    writes[2 * index - 1], writes[2 * index] = rule.field, FRESH
  end

  return function(ticket, refused)
    local key, reply, latest, any_fresh = KEYS[taken + number], reply, 0, false
    local stored = call('HMGET', key, unpack(fields))
    for each = 1, #places do
      local index, own_rule = places[each], nil
      stored[index], own_rule = ledger.present_state(rules[index], key, stored[index])
      steps[index] = own_rule and step_of(own_rule) or usual_steps[index]
    end
    for index = 1, #rules do
      local rule = rules[index]
      local at = replied + 3 * rule.index
      local wait, remaining, reset, state, ttl = steps[index](stored[index] or FRESH, rule.cost)
      reply[at + 1], reply[at + 2], reply[at + 3], writes[2 * index] = wait, remaining, reset, state
      if wait > 0 and not rule.shadow then refused = true end
      if ttl > latest then latest = ttl end
      if reset == 0 then any_fresh = true end
    end
    if next_link then refused = next_link(ticket, refused) end

    if not (refused or any_fresh) then
      local added = call('HSET', key, unpack(writes))
      if latest > 0 then keep_for(key, latest, added) end
      for each = 1, #places do
        local index = places[each]
        local rule = rules[index]
        if rule.terms then ledger.record(rule, key, stored[index], writes[2 * index]) end
      end
      return false
    end
    -- One by one, as some have nothing to save: after a refusal, all but those of an edited rule.
    for index, rule in ipairs(rules) do
      local at, before = replied + 3 * rule.index, stored[index] or FRESH
      local _, remaining, reset, state, ttl = steps[index](before, not refused and rule.cost)
      reply[at + 2], reply[at + 3] = remaining, reset
      if state ~= before then
        save_state(key, rule.field, state, ttl)
        if rule.terms then ledger.record(rule, key, before, state) end
      end
    end
    return refused
  end
end

-- The rules come in groups, one for each key. Answers wait, remaining and reset for each rule, in
-- the order of their `index`.
function operations.admit(operation)
  local groups, chain = operation.groups, nil
  for number = #groups, 1, -1 do
    local rules = groups[number]
    if rules[1].field then
      chain = fields_link(rules, number, chain)
    else
      chain = own_key_link(rules[1], number, chain)
    end
  end
  return chain
end

-- Ends a lease.
function operations.release()
  return function(ticket) call('ZREM', KEYS[taken + 1], ticket) end
end
