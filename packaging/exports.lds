/* Keeps our copies of other libraries' inline functions from replacing a program's own. */
{
  global: *yonder*;
  local: *;
};
