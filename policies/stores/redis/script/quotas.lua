-- What a request's own charge needs of the record.

exports.edits, exports.subject_of = edits, subject_of

-- A quota's state in the present period, and the rule that holds there if that is not `rule`.
function exports.present_state(rule, key, stored)
  if stored and stored ~= FRESH then
    if is_usual(rule, stored) then return stored end
  elseif not rule.terms then
    return FRESH
  end
  return edits().open(rule, key, stored)
end

function exports.record(rule, key, before, after)
  -- Only a clock that has stepped back can be in a period that is final.
  if skew > 0 and edits().record_late(rule, key, before, after) then return end
  if restarted_at > 0 and (before == FRESH or math.abs(unpack_state('<d', before, 9)) < restarted_at) then
    edits().before_change(rule.field, key, before, after)
  end
  record(rule.field, rule.terms, key, before, after)
end
