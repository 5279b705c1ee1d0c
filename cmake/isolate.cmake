# Joins OBJECTS into OUTPUT, and makes every function but ENTRY local to it. Run with `cmake -P`.

execute_process(COMMAND "${LINKER}" -r --force-group-allocation -o "${OUTPUT}" ${OBJECTS} COMMAND_ERROR_IS_FATAL ANY)

# objcopy cannot make GCC's "unique" symbols local. They are the variables of inline code, and get names of their own.
execute_process(COMMAND "${NM}" --portability "${OUTPUT}" OUTPUT_VARIABLE symbols COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[^\n ]+ u " renames "${symbols}")
cmake_path(GET OUTPUT STEM suffix)
list(TRANSFORM renames REPLACE "(.+) u " "--redefine-sym=\\1=\\1.${suffix}")

execute_process(COMMAND "${OBJCOPY}" --keep-global-symbol=${ENTRY} ${renames} "${OUTPUT}" COMMAND_ERROR_IS_FATAL ANY)
