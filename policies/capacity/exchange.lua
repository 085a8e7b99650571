#!lua
-- One process's call: it hands in its report or, if it leads, collects the others'.
-- Answers the trial, how long ago that was written, whether the caller leads, and the reports.
local leader_key, trial_key, reports_key = unpack(KEYS)
local process, trial, report = unpack(ARGV)

-- In milliseconds. The time that a trial has left to live also tells how old it is, so the
-- processes need no common clock.
local LEAD_LASTS, TRIAL_LASTS = 1000, 10000
local MAX_REPORTS = 4096

local leader, reports = redis.call('GET', leader_key), {}
-- A new leader first takes up the last one's trial.
if leader == process and trial ~= '' then redis.call('SET', trial_key, trial, 'PX', TRIAL_LASTS) end
local leads = report ~= '' and (not leader or leader == process)
if leads then
  redis.call('SET', leader_key, process, 'PX', LEAD_LASTS)
  reports = redis.call('HVALS', reports_key)
  if #reports > 0 then redis.call('DEL', reports_key) end
elseif report ~= '' then
  local count = redis.call('HLEN', reports_key)
  if count < MAX_REPORTS then
    redis.call('HSET', reports_key, count, report)
    redis.call('PEXPIRE', reports_key, LEAD_LASTS)
  end
end
local age = TRIAL_LASTS - redis.call('PTTL', trial_key)
return { redis.call('GET', trial_key), age, leads and 1 or 0, reports }
